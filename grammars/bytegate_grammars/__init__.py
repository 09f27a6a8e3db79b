"""What may be written: types, schemas and grammars as constraints. Knows no model's vocabulary."""
