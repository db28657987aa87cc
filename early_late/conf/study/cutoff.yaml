# When should early dropout end? The shares are the paper's cutoffs, 2 to 450 of 600 epochs.
key: schedule.cutoff_epoch
shares: [0.00333333333, 0.00833333333, 0.0333333333, 0.0833333333, 0.166666667, 0.25, 0.5, 0.75]
references: [none, standard]
schedules: [early]
