_target_: null  # a function of an array (n, D), or a class of callables; +simulator.KEY adds a setting
