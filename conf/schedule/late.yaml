name: late
