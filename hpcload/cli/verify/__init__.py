"""`hpcload verify`: launch a program several ways, and compare what its probes record.

All of this runs in the command's own process, which is no rank. `hpcload.probe` runs in the ranks,
and defines launch, leader, follower, control, sketch and aligned.

Read `verification.py` first: `command.py` starts it, and it chooses the launches. `launching.py`
runs each, `trace.py` collects its records, `compare.py` compares two traces, and `wording.py`
writes the report.
"""
