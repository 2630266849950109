"""`kiln cache`."""

from __future__ import annotations

import time

import typer

from tensorkiln import settings
from tensorkiln.cli import arguments
from tensorkiln.cli.output import bytes_text, print_json, print_table, say
from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import ArtifactError
from tensorkiln.runtime.cache.folder import CacheFolder

commands = typer.Typer(help="Show or empty the compile cache.", no_args_is_help=True, rich_markup_mode=None)


@commands.command()
def info(as_json: arguments.AsJson = False) -> None:
    """Show where the cache is and what it holds."""
    folder, limit = CacheFolder(settings.cache_folder()), settings.cache_limit()
    entries = folder.entries()
    binaries = folder.binary_entries()
    total = sum(entry.nbytes for entry in (*entries, *binaries))
    if as_json:
        listed = [{"path": str(entry.path), "bytes": entry.nbytes, "last_used": entry.last_used} for entry in entries]
        print_json({"folder": str(folder.path), "bytes": total, "limit": limit, "entries": listed})
        return
    kernels = f" and {counted(len(binaries), 'kernel')} for OpenCL" if binaries else ""
    say(f"{folder.path} holds {_models(len(entries))}{kernels}: {bytes_text(total)} of at most {bytes_text(limit)}.")
    if entries:
        rows = (
            (
                entry.path.name,
                bytes_text(entry.nbytes),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
            )
            for entry in entries
        )
        print_table(["artifact", "size", "last used"], rows, numbers=["size"])


@commands.command()
def clear(as_json: arguments.AsJson = False) -> None:
    """Remove every compiled model. Programs that are running one are not disturbed."""
    folder = CacheFolder(settings.cache_folder())
    entries = folder.entries()
    total = sum(entry.nbytes for entry in (*entries, *folder.binary_entries()))
    folder.clear()
    if stuck := set(entries) & set(folder.entries()):
        raise ArtifactError(f"cannot remove {_models(len(stuck))} from '{folder.path}'. Is the folder read-only?")
    if as_json:
        print_json({"folder": str(folder.path), "removed": len(entries), "bytes": total})
    else:
        say(f"Removed {_models(len(entries))} ({bytes_text(total)}) from {folder.path}.")


def _models(count: int) -> str:
    return f"{count} compiled model{'' if count == 1 else 's'}"
