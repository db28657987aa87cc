"""Planning runs that answer a question: a study, or a diagnosis."""
