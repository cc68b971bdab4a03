"""`grpedge doctor`."""

from dataclasses import asdict

from typer import Exit

from grpedge.cli.console import print_json
from grpedge.cli.options import JsonOption


def command(json: JsonOption = False) -> None:
    """Say what this machine can run, and how to fix what it cannot. Exits with 1 if something installed is broken."""
    from grpedge.diagnosis import diagnose

    findings = list(diagnose())
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.state:7}{finding.subject}: {finding.detail}")
            if finding.fix:
                print(f"{'':7}fix: {finding.fix}")
    if any(finding.state == "broken" for finding in findings):
        raise Exit(1)
