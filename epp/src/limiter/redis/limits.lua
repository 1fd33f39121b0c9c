-- Reserves, renews or settles one request atomically at all its levels, by the same rules as the picker's ledger.
-- Each level has two keys: a hash of counts, and a sorted set of leases named ID:COST, scored by their expiry.

local call = cjson.decode(ARGV[1])
local WINDOW = 61
local IDLE_TTL = '86400'
local CLOCK_TOLERANCE = 1000
local FEWEST_PARTS, MOST_PARTS = 4, 16
local FIELDS = {
  'requests', 'tokens', 'oldest', 'latest', 'reserved', 'debtSince', 'debtUntil',
  'dayStart', 'day', 'dayRaised', 'monthStart', 'month', 'monthRaised',
}
local PERIODS = { 'day', 'month' }
local ADMITTED, REQUESTS, TOKENS, CONCURRENCY, SPENT, RESERVED = 0, 1, 2, 3, 4, 6
local second = math.floor(call.now / 1000)

local function read_bucket(level, at)
  local name = string.format('%d', at)
  local counts = redis.call('HMGET', level.key, 'r' .. name, 't' .. name)
  return tonumber(counts[1]) or 0, tonumber(counts[2]) or 0
end

local function add_counts(level, at, requests, tokens)
  local name = string.format('%d', at)
  -- Some releases of Redis 7.2 would write a round number as 1e+8, which HINCRBY refuses.
  redis.call('HINCRBY', level.key, 'r' .. name, string.format('%d', requests))
  redis.call('HINCRBY', level.key, 't' .. name, string.format('%d', tokens))
  level.requests, level.tokens = level.requests + requests, level.tokens + tokens
  level.oldest = level.oldest == 0 and at or math.min(level.oldest, at)
  level.latest = math.max(level.latest, at)
end

-- The seconds up to `last` that may have counts. After a step of the clock, they can be days apart.
local function seconds_through(level, last)
  local seconds = {}
  if last - level.oldest <= 2 * WINDOW then
    for at = level.oldest, last do seconds[#seconds + 1] = at end
    return seconds
  end
  for _, name in ipairs(redis.call('HKEYS', level.key)) do
    local at = tonumber(string.match(name, '^r(%d+)$'))
    if at and at <= last then seconds[#seconds + 1] = at end
  end
  return seconds
end

-- Takes the seconds up to `last` out of the window.
local function drop_through(level, last)
  if level.oldest == 0 or level.oldest > last then return end
  for _, at in ipairs(seconds_through(level, math.min(level.latest, last))) do
    local requests, tokens = read_bucket(level, at)
    redis.call('HDEL', level.key, 'r' .. at, 't' .. at)
    level.requests, level.tokens = level.requests - requests, level.tokens - tokens
  end
  level.oldest = math.max(level.oldest, last + 1)
  if level.oldest > level.latest then level.oldest, level.latest = 0, 0 end
end

-- After the clock steps back, state with future timestamps must not block requests or keep charges from counting.
local function allow_for_clock_step(level)
  if level.latest > second + WINDOW then
    drop_through(level, level.latest)
    level.latest = 0
  end
  if level.debtSince > second + WINDOW then level.debtSince, level.debtUntil = 0, 0 end
  for _, period in ipairs(PERIODS) do
    if level[period .. 'Raised'] > call.now + CLOCK_TOLERANCE then level[period .. 'Raised'] = call.now end
  end
end

-- Switches to another day or month. The old one is saved, since a late settlement or a clock step may return to it.
-- The fields with `Aside` in their names hold that saved period: its start, its spend and its `Raised` time.
local function enter_period(level, period, start)
  local names = { period .. 'AsideStart', period .. 'Aside', period .. 'AsideRaised' }
  local saved = redis.call('HMGET', level.key, unpack(names))
  redis.call('HSET', level.key,
    names[1], level[period .. 'Start'], names[2], level[period], names[3], level[period .. 'Raised'])
  if tonumber(saved[1]) ~= start then saved = { start, 0, 0 } end
  level[period .. 'Start'], level[period], level[period .. 'Raised'] = start, tonumber(saved[2]), tonumber(saved[3])
end

-- For a request larger than the whole tpm, returns the second at which its token debt is paid off.
local function debt_paid_at(level, began, tokens)
  local tpm = level.terms.tpm
  return tpm and tpm > 0 and tokens > tpm and began + math.floor(tokens * 60 / tpm)
end

local function record_debt(level, began, tokens)
  local paid_at = debt_paid_at(level, began, tokens)
  if paid_at and paid_at > level.debtUntil then level.debtSince, level.debtUntil = began, paid_at end
end

local function release(level, lease)
  if redis.call('ZREM', level.leases, lease) == 0 then return false end
  level.reserved = math.max(0, level.reserved - tonumber(string.match(lease, ':(%d+)$')))
  return true
end

local function lease_name(cost)
  return string.format('%s:%d', call.id, cost)
end

local function add_lease(level, cost)
  if redis.call('ZADD', level.leases, call.now + call.ttl, lease_name(cost)) == 0 then return false end
  level.reserved = level.reserved + cost
  return true
end

-- A picker that never received the reply to its reservation does not know the amount in the lease's name.
local function find_lease(level)
  if call.reserved then return lease_name(call.reserved) end
  local cursor = '0'
  repeat
    local page = redis.call('ZSCAN', level.leases, cursor, 'MATCH', call.id .. ':*', 'COUNT', '1000')
    if page[2][1] then return page[2][1] end
    cursor = page[1]
  until cursor == '0'
  return lease_name(0)
end

local function load_level(index)
  local level = { key = KEYS[2 * index - 1], leases = KEYS[2 * index], terms = call.levels[index] }
  local values = redis.call('HMGET', level.key, unpack(FIELDS))
  for position, field in ipairs(FIELDS) do
    values[position] = tonumber(values[position]) or 0
    level[field] = values[position]
  end
  level.stored = values
  drop_through(level, second - WINDOW)
  -- Only a reservation is sure to carry the current time.
  if call.step == 'reserve' then allow_for_clock_step(level) end
  for _, expired in ipairs(redis.call('ZRANGEBYSCORE', level.leases, '-inf', call.now, 'LIMIT', '0', '1000')) do
    release(level, expired)
  end
  level.open = redis.call('ZCARD', level.leases)
  if level.open == 0 then level.reserved = 0 end
  for position, period in ipairs(PERIODS) do
    if call.starts[position] ~= level[period .. 'Start'] then enter_period(level, period, call.starts[position]) end
    -- A floor is the picker's lower bound on the spend. Raising the count to it restores spend that Redis has lost.
    -- The `Raised` field records when that last happened.
    local floor = level.terms.floors and level.terms.floors[position] or 0
    if floor > level[period] then
      level[period], level[period .. 'Raised'] = floor, call.now
    end
  end
  return level
end

local function save_level(level)
  local changes = {}
  for position, field in ipairs(FIELDS) do
    if level[field] ~= level.stored[position] then
      changes[#changes + 1] = field
      changes[#changes + 1] = level[field]
    end
  end
  if #changes > 0 then redis.call('HSET', level.key, unpack(changes)) end
  redis.call('EXPIRE', level.key, IDLE_TTL)
  redis.call('EXPIRE', level.leases, IDLE_TTL)
end

-- Returns the seconds until `total` falls to `room`. `kind` is REQUESTS or TOKENS.
local function retry_after(level, kind, total, room)
  for at = math.max(level.oldest, second - WINDOW), level.latest do
    total = total - (select(kind, read_bucket(level, at)))
    if total <= room then return at + WINDOW - second end
  end
  return WINDOW
end

local function over_budget(levels)
  local reserved
  for index, level in ipairs(levels) do
    for position = #PERIODS, 1, -1 do
      local budget = level.terms[PERIODS[position]]
      local room = budget and call.cost > 0 and budget - level[PERIODS[position]] - call.cost
      if room and room < 0 then return { SPENT + position - 1, index, 0 } end
      if room and level.reserved > room then reserved = reserved or { RESERVED + position - 1, index, 0 } end
    end
  end
  return reserved
end

-- Returns the cost plus the extra cost. A budget is tight if the whole extra cost would leave it less than a quarter of
-- what is free. A tight budget grants at most 1/4 to 1/16 of what is free: the more requests are open, the less.
local function amount_to_reserve(levels)
  local granted = call.extraCost
  for _, level in ipairs(levels) do
    for _, period in ipairs(PERIODS) do
      local budget = call.extraCost > 0 and level.terms[period]
      local free = budget and budget - level[period] - call.cost - level.reserved
      if free and free - call.extraCost < math.floor(free / FEWEST_PARTS) then
        granted = math.min(granted, math.floor(free / math.min(MOST_PARTS, FEWEST_PARTS + level.open)))
      end
    end
  end
  return call.cost + granted
end

local function over_rate(levels)
  local longest
  local function refuse(bound, index, wait)
    if not longest or wait > longest[3] then longest = { bound, index, wait } end
  end
  for index, level in ipairs(levels) do
    local terms = level.terms
    if terms.rpm and level.requests >= terms.rpm then
      refuse(REQUESTS, index, retry_after(level, REQUESTS, level.requests, terms.rpm - 1))
    end
    -- A request that is larger than the whole limit fits only in an empty minute.
    local room = terms.tpm and math.max(0, terms.tpm - call.tokens)
    if room and level.tokens > room then refuse(TOKENS, index, retry_after(level, TOKENS, level.tokens, room)) end
    if room and level.debtUntil > second then refuse(TOKENS, index, level.debtUntil - second) end
    if terms.concurrency and level.open >= terms.concurrency then refuse(CONCURRENCY, index, 0) end
  end
  return longest
end

-- Each step returns three numbers and a flag: for a reservation that it was waived, for a settlement that it was charged.
-- A reservation also returns the amount that it holds.
local steps = {}

function steps.reserve(levels)
  local budget_refusal = over_budget(levels)
  local waived = call.mayWaive and budget_refusal ~= nil
  local refusal = not waived and budget_refusal or over_rate(levels)
  if refusal then return refusal, waived end
  local reserved = waived and 0 or amount_to_reserve(levels)
  for _, level in ipairs(levels) do
    if add_lease(level, reserved) then
      add_counts(level, second, 1, call.tokens)
      record_debt(level, second, call.tokens)
    end
  end
  return { ADMITTED, 0, 0 }, waived, reserved
end

-- A lease that Redis has lost, or never had, is created again.
function steps.renew(levels)
  for _, level in ipairs(levels) do add_lease(level, call.reserved) end
  return { ADMITTED, 0, 0 }, false
end

-- Only the call that ends the lease counts, so repeating it changes nothing.
function steps.settle(levels)
  local charged, began, used = true, math.floor(call.began / 1000), call.used or { tokens = 0, cost = 0 }
  for _, level in ipairs(levels) do
    if release(level, find_lease(level)) then
      local requests, tokens = read_bucket(level, began)
      if requests > 0 then
        add_counts(level, began, call.used and 0 or -1, 0 - math.min(tokens, math.max(0, call.tokens - used.tokens)))
      end
      if used.tokens > call.tokens then
        add_counts(level, second, 0, used.tokens - call.tokens)
        record_debt(level, second, used.tokens - call.tokens)
      end
      if level.debtSince == began and level.debtUntil == debt_paid_at(level, began, call.tokens) then
        level.debtSince, level.debtUntil = 0, 0
        record_debt(level, began, used.tokens)
      end
      for _, period in ipairs(PERIODS) do
        -- If the spend was raised to the picker's lower bound after the request ended, it may already include this cost.
        -- The cost is then skipped, because a later lower bound corrects an undercount but never an overcount.
        if level[period .. 'Raised'] <= call.now then level[period] = level[period] + used.cost end
      end
    else
      charged = false
    end
  end
  return { ADMITTED, 0, 0 }, charged
end

-- When Redis is out of memory, it refuses a script only if the script's first write could allocate.
redis.call('HSETNX', KEYS[1], 'requests', 0)
local levels = {}
for index = 1, #call.levels do levels[index] = load_level(index) end
local outcome, flag, reserved = steps[call.step](levels)
local readings = {}
for index, level in ipairs(levels) do
  save_level(level)
  local reset = level.oldest == 0 and 0 or level.latest + WINDOW - second
  local open_requests = redis.call('ZCARD', level.leases)
  readings[index] =
    { level.requests, level.tokens, open_requests, reset, level.dayStart, level.day, level.monthStart, level.month }
end
return { outcome, flag and 1 or 0, reserved or 0, readings }
