# What does dropout do to the gradients?
schedules: [standard]
probe_points: 40
