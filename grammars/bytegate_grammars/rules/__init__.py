"""A user's grammar as a `tree` for each rule, whatever its syntax was: cut into `lexemes`, then `writing`."""
