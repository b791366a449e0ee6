//! Ids, limits, control messages and the authenticated channel.
