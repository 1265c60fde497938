"""Jobs for the executor's tests, in a module that workers can import."""

import os
import threading


def act(what, marker=None):
    from epidverify.core.errors import InputError

    if what == "die" or (what == "die once" and not marker.exists()):
        if marker:
            marker.touch()
        os._exit(1)
    if what == "hang":
        threading.Event().wait()
    if what == "refuse":
        raise InputError("plan.dcm: damaged")
    if what == "bug":
        return 1 / 0
    if what == "threads":
        from epidverify.core.threads import pool_size

        return pool_size()
    return os.getpid()


def verify_or_die(job):
    """In a worker, which has the job's own method."""
    if job.match.plan.label == "deadly":
        os._exit(1)
    return job.run()
