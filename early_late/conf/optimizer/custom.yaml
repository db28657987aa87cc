# Any optimizer: optimizer._target_=torch.optim.RMSprop, with options as in +optimizer.alpha=0.9.
# Keys that stay null take the optimizer's own defaults.
_target_: ???
