//! Scenarios that run the real programs on real kernels, in the guests of the lab.

mod the_lab;
