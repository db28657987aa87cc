# Is early dropout only a second warm-up?
key: warmup_epochs
shares: [0, 0.0333333333, 0.0833333333, 0.166666667]
