# All six schedules, each at its best rate.
key: schedule
values: [standard, early, late, increasing, decreasing]
tune_key: dropout.rate
tune_values: [0.05, 0.1, 0.2]
