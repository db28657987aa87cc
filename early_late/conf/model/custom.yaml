# Your own class: model._target_=my_file.MyNet, with options as in +model.width=64.
_target_: null
label: null
checkpoint: null
