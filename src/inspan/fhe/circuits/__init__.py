"""One engine under integers and circuit files: build a netlist, fuse it, schedule it, run it."""
