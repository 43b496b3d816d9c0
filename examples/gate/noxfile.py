import os

import nox

# The path or git URL of maskspec.
MASKSPEC = os.environ.get("MASKSPEC", "../maskspec")


@nox.session
def masks(session):
    session.install(MASKSPEC, "pytest")
    session.run("python", "-m", "pytest", "-m", "maskspec", *session.posargs)
