"""Training through the loss of ranks: commit to memory, regroup, and roll back.

restart     restartable() and steps(), which call the user's function again
in_place    DataParallel(survive=True), which repairs what the script has built
loop        what both do between steps
parts       what is saved of a model, an optimizer or any other object
commits     such state as blocks of the library's snapshots
job         who the ranks are
"""
