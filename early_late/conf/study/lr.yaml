# Does the gain survive a tuned learning rate? Both arms run at every rate, and meet at their best.
key: optimizer.lr
values: [0.001, 0.002, 0.004, 0.01, 0.02, 0.04]
tune_key: optimizer.lr
