"""Tool calls still import the proof from here. It lives beside the grammar that it is about."""

from bytegate_grammars.schema.json_grammar import forces_little as forces_little
