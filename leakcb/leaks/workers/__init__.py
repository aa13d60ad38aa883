"""DataLoader workers whose private memory grows.

`detector` runs in the main process. Through `link` it asks one growing worker to inspect itself, which that does in
`engine/in_worker.py` with the usual detector of holders and with `unheld`. `copied` names what a worker only copies.
"""
