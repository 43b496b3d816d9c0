"""What every verb shares: the request, the search for cases, findings, and the verdict."""
