-- The Nexmark queries, but for q12, whose windows are in processing time. Where the usual text leaves
-- the choice among tied rows open, the order here decides it.

-- q0: pass through
SELECT auction, bidder, price, ts, extra FROM bid;

-- q1: currency conversion
SELECT auction, bidder, 0.908 * price AS price, ts, extra FROM bid;

-- q2: selection
SELECT auction, price FROM bid WHERE auction % 123 = 0;

-- q3: local item suggestion
SELECT p.name, p.city, p.state, a.id
FROM auction a JOIN person p ON a.seller = p.id
WHERE a.category = 10 AND p.state IN ('or', 'id', 'ca');

-- q4: average price for a category
SELECT category, avg(top) AS mean
FROM (
  SELECT a.category, max(b.price) AS top
  FROM auction a, bid b
  WHERE a.id = b.auction AND b.ts BETWEEN a.ts AND to_timestamp_millis(a.expires)
  GROUP BY a.id, a.category)
GROUP BY category;

-- q5: hot items
WITH counts AS (
  SELECT auction, window_start, window_end, count(*) AS bids
  FROM hop(bid, ts, INTERVAL '2 seconds', INTERVAL '10 seconds')
  GROUP BY auction, window_start, window_end)
SELECT c.auction, c.bids
FROM counts c JOIN (
  SELECT window_start, window_end, max(bids) AS most FROM counts GROUP BY window_start, window_end) m
ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.bids >= m.most;

-- q6: average selling price by seller, over the last ten sales
SELECT seller, avg(price) OVER (PARTITION BY seller ORDER BY ts, id ROWS 10 PRECEDING) AS mean
FROM (
  SELECT a.id, a.seller, b.price, b.ts,
         row_number() OVER (PARTITION BY a.id, a.seller ORDER BY b.price DESC, b.ts) AS place
  FROM auction a, bid b
  WHERE a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires)
WHERE place <= 1;

-- q7: highest bid
SELECT b.auction, b.price, b.bidder, b.ts, b.extra
FROM bid b JOIN (
  SELECT max(price) AS top, window_end FROM tumble(bid, ts, INTERVAL '10 seconds')
  GROUP BY window_start, window_end) w
ON b.price = w.top AND b.ts BETWEEN w.window_end - INTERVAL '10 seconds' AND w.window_end;

-- q8: new users who sell
SELECT p.id, p.name, p.window_start
FROM (
  SELECT id, name, window_start, window_end FROM tumble(person, ts, INTERVAL '10 seconds')
  GROUP BY id, name, window_start, window_end) p
JOIN (
  SELECT seller, window_start, window_end FROM tumble(auction, ts, INTERVAL '10 seconds')
  GROUP BY seller, window_start, window_end) a
ON p.id = a.seller AND p.window_start = a.window_start AND p.window_end = a.window_end;

-- q9: winning bids
SELECT id, item_name, description, initial_bid, reserve, seller, category, bidder, price, bid_time
FROM (
  SELECT a.*, b.bidder, b.price, b.ts AS bid_time,
         row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.ts, b.bidder) AS place
  FROM auction a, bid b
  WHERE a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires)
WHERE place <= 1;

-- q10: log to a partitioned table
SELECT auction, bidder, price, ts, extra, to_char(ts, '%Y-%m-%d') AS dt, to_char(ts, '%H:%M') AS hm
FROM bid;

-- q11: user sessions
SELECT bidder, count(*) AS bids, window_start, window_end
FROM session(bid, ts, INTERVAL '10 seconds', bidder)
GROUP BY bidder, window_start, window_end;

-- q13: join with a side input
SELECT b.auction, b.bidder, b.price, b.ts, side.name
FROM bid b JOIN (SELECT value AS key, CAST(value AS VARCHAR) AS name FROM range(10000)) side
ON b.auction % 10000 = side.key;

-- q14: calculation
SELECT auction, bidder, 0.908 * price AS price,
       CASE WHEN extract(hour FROM ts) BETWEEN 8 AND 18 THEN 'day'
            WHEN extract(hour FROM ts) <= 6 OR extract(hour FROM ts) >= 20 THEN 'night'
            ELSE 'other' END AS time_of_day,
       ts, extra, length(extra) - length(replace(extra, 'c', '')) AS cs
FROM bid WHERE 0.908 * price > 1000000 AND 0.908 * price < 50000000;

-- q15: bidding statistics
SELECT CAST(ts AS DATE) AS bid_day, count(*) AS bids,
       count(*) FILTER (WHERE price < 10000) AS low_bids,
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bids,
       count(*) FILTER (WHERE price >= 1000000) AS high_bids,
       count(DISTINCT bidder) AS bidders,
       count(DISTINCT bidder) FILTER (WHERE price < 10000) AS low_bidders,
       count(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bidders,
       count(DISTINCT bidder) FILTER (WHERE price >= 1000000) AS high_bidders,
       count(DISTINCT auction) AS auctions,
       count(DISTINCT auction) FILTER (WHERE price < 10000) AS low_auctions,
       count(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_auctions,
       count(DISTINCT auction) FILTER (WHERE price >= 1000000) AS high_auctions
FROM bid GROUP BY 1;

-- q16: channel statistics
SELECT channel, CAST(ts AS DATE) AS bid_day, max(to_char(ts, '%H:%M')) AS last_minute,
       count(*) AS bids,
       count(*) FILTER (WHERE price < 10000) AS low_bids,
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bids,
       count(*) FILTER (WHERE price >= 1000000) AS high_bids,
       count(DISTINCT bidder) AS bidders,
       count(DISTINCT bidder) FILTER (WHERE price < 10000) AS low_bidders,
       count(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bidders,
       count(DISTINCT bidder) FILTER (WHERE price >= 1000000) AS high_bidders,
       count(DISTINCT auction) AS auctions,
       count(DISTINCT auction) FILTER (WHERE price < 10000) AS low_auctions,
       count(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_auctions,
       count(DISTINCT auction) FILTER (WHERE price >= 1000000) AS high_auctions
FROM bid GROUP BY 1, 2;

-- q17: auction statistics
SELECT auction, CAST(ts AS DATE) AS bid_day, count(*) AS bids,
       count(*) FILTER (WHERE price < 10000) AS low,
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle,
       count(*) FILTER (WHERE price >= 1000000) AS high,
       min(price) AS lowest, max(price) AS highest, avg(price) AS mean, sum(price) AS total
FROM bid GROUP BY 1, 2;

-- q18: last bid of each bidder on each auction
SELECT auction, bidder, price, channel, url, ts, extra
FROM (
  SELECT *, row_number() OVER (PARTITION BY bidder, auction ORDER BY ts DESC, price DESC, extra) AS place
  FROM bid)
WHERE place <= 1;

-- q19: top ten bids of each auction
SELECT * FROM (
  SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC, ts, extra) AS place FROM bid)
WHERE place <= 10;

-- q20: bids with their auctions
SELECT b.auction, b.bidder, b.price, b.channel, b.url, b.ts, b.extra, a.item_name, a.description,
       a.initial_bid, a.reserve, a.ts AS opened, a.expires, a.seller, a.category,
       a.extra AS auction_extra
FROM bid b JOIN auction a ON b.auction = a.id
WHERE a.category = 10;

-- q21: channel ids
SELECT auction, bidder, price, channel,
       CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2'
            WHEN 'baidu' THEN '3' ELSE regexp_match(url, '[&?]channel_id=([^&]*)')[1] END AS channel_id
FROM bid
WHERE url ~ '[&?]channel_id=' OR lower(channel) IN ('apple', 'google', 'facebook', 'baidu');

-- q22: directories of a URL
SELECT auction, bidder, price, channel, split_part(url, '/', 4) AS dir1,
       split_part(url, '/', 5) AS dir2, split_part(url, '/', 6) AS dir3
FROM bid;
