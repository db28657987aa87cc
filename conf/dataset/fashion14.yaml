name: fashion14
