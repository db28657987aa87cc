# Does a shorter early dropout want a higher rate? Every rate runs at every cutoff.
key: schedule.cutoff_epoch
shares: [0.0333333333, 0.0833333333, 0.166666667, 0.25, 0.5]
second_key: dropout.rate
second_values: [0.05, 0.1, 0.2, 0.4]
