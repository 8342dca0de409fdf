"""Where in the user's code a call comes from."""

import inspect
import os
import sysconfig

_NOT_THE_USERS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib")},
    os.path.dirname(os.path.dirname(__file__)),
)


def users_lines() -> list[str]:
    """The function and line of each of the user's frames, innermost first. They are alike on all hosts."""
    lines = []
    frame = inspect.currentframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_USERS) and "site-packages" not in path:
            lines.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        frame = frame.f_back
    return lines
