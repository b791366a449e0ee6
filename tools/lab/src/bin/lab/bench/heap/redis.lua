-- Adds the records of customers ARGV[1] to ARGV[2] of an imaginary shop to Redis: a session in
-- JSON, a hash, a list of events, and a place in a sorted set.
local names = {"ada", "bruno", "chen", "dara", "emil", "farah", "goran", "hana", "ivan", "june"}
local events = {"view", "search", "add_to_cart", "checkout", "login", "logout"}
local function pick(list) return list[math.random(#list)] end
local function token()
  return string.format("%07x%07x%07x", math.random(2^28), math.random(2^28), math.random(2^28))
end

math.randomseed(tonumber(ARGV[1]))
for id = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  local name, seen = pick(names), 1700000000 + math.random(30000000)
  local address = string.format("10.%d.%d.%d", math.random(255), math.random(255), math.random(255))
  local session = {user = id, csrf = token(), address = address, seen = seen, locale = "en_GB"}
  redis.call("set", "session:" .. token(), cjson.encode(session), "ex", 86400)
  redis.call("hset", "user:" .. id, "name", name, "created", seen, "balance", math.random(100000),
    "email", name .. math.random(9999) .. "@example.com")
  for _ = 1, math.random(6) do
    redis.call("rpush", "events:" .. id, pick(events) .. ":/products/" .. math.random(50000))
  end
  redis.call("zadd", "scores:" .. id % 16, math.random() * 1000, "user:" .. id)
end
