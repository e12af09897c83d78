"""`make bench`: times tfshard against its peers, which are the scripts that a user would otherwise write.

`harness` runs commands and `inputs` builds their data. Each suite prints Markdown tables for docs/performance.md. The
peers (`*peer*.py`, `plain.py`, `limit.py`) run as standalone scripts, so that they import nothing of tfshard.
"""
