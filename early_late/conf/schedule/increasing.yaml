name: increasing
