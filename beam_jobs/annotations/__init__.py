"""Parsers that give a source's samples their targets and splits. `detection` lists the formats and selects one."""
