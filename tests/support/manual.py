import re

from .nodes import ROOT

PAGES = {file.name: file for file in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
SQL_BLOCK = re.compile(r"```sql\n(.*?)```", re.DOTALL)


def statements(page):
    """Return the page's SQL statements. Only a semicolon at the end of a line ends one."""
    return [
        statement.strip()
        for block in SQL_BLOCK.findall(page.read_text())
        for statement in re.split(r";[ \t]*(?:--.*)?$", block, flags=re.MULTILINE)[:-1]
    ]


def python_examples(page):
    """Return the page's Python code blocks, in order."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
