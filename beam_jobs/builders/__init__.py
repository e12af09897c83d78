"""Turns the raw columns of any source into features. Sources and annotation parsers only parse."""
