name: early
