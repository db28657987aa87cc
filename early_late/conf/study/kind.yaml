# Dropout beside its relatives. Kinds that the model lacks are left out.
key: dropout.kind
values: [dropout, stochastic_depth, drop_connect, input]
schedules: [early, standard]
skip_unfit: true
