"""Running a program on one member: forward, the adjoint pass, readout and sampling."""
