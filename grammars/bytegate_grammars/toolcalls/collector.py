"""Moved."""

from bytegate_grammars.toolcalls.parser import Collector as Collector
