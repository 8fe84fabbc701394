"""From a launcher's variables to a process group: rendezvous, and the choice of a back end."""
