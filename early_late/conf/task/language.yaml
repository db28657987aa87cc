name: language
