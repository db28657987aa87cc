# How much should the schedule drop?
key: dropout.rate
values: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7]
