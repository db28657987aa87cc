name: decreasing
