from __future__ import annotations

from typing import Any


def query(session: Any, sql: str) -> Any:
    """The result as a pandas DataFrame."""
    with session.execute_query_statement(sql) as result:
        return result.todf()
