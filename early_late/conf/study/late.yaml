# When should late dropout begin? The shares are the paper's cutoffs, 2 to 200 of 300 epochs.
key: schedule.cutoff_epoch
shares: [0.00666666667, 0.0166666667, 0.0666666667, 0.166666667, 0.333333333, 0.5, 0.666666667]
schedules: [late]
references: [none, standard]
experiment: overfit
