"""Training through the loss of ranks: commit to memory, regroup, and roll back.

restart     restartable() and steps(), which call the user's function again
in_place    DataParallel(survive=True), which repairs what the script has built
loop        what both do between steps
calls       where in the script a commit was made
past_calls  calls of steps() that a restarted script comes to again
archive     the commits at their ends, on disk
caller      the variables that their loops have set
reductions  what was reduced between them
parts       what is saved of a model, an optimizer or any other object
commits     such state as blocks of the library's snapshots
job         who the ranks are
"""
