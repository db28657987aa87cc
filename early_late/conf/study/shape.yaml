# How should the rate fall to zero? Each shape runs at its best rate.
key: schedule.shape
values: [linear, constant, cosine]
tune_key: dropout.rate
tune_values: [0.05, 0.1, 0.2]
schedules: [early]
