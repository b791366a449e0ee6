//! Serves a volume as /dev/ublkbN.
