"""The two things that we ask of Slurm directly. submitit does the rest."""

import subprocess


def any_queued(ids: list[str]) -> bool:
    if not ids:
        return False
    command = ["squeue", "--noheader", f"--jobs={','.join(ids)}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:  # a busy controller is no reason to give up on the jobs
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())


def cancel(ids: list[str]) -> None:
    if ids:
        subprocess.run(["scancel", *ids], capture_output=True)
