//! What both programs need from the machine that they run on.
