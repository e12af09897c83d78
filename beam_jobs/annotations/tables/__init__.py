"""Label tables: CSV and other delimited text, workbooks and JSON, with a row for each image.

`parsing` lists the ways to parse a file, `reading` selects the one that names the source's files, `matching` finds
each row's image, `columns` infers which columns hold splits and labels, and `join` gives every image its target.
"""
