import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def status(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def growth(work):
    """By how many bytes the peak RSS passes the RSS from before the work."""
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return status("VmHWM") - before


def command(line, folder, exit_status=0):
    """Runs one of the wheel's commands, and returns its JSON."""
    program, *words = line.split()
    done = subprocess.run([Path(sys.executable).with_name(program), *words, "--json"], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == exit_status, done.stderr
    return json.loads(done.stdout)
