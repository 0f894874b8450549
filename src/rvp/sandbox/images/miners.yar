// Each rule wants a kind of file and several independent markers. Documentation, block lists and other
// scanners' signatures (this file too) mention the same words, and must not match.

rule miner_program {
  strings:
    $pool_tcp = "stratum+tcp://"
    $pool_ssl = "stratum+ssl://"
    $pool_tls = "stratum+tls://"
    $call_subscribe = "mining.subscribe"
    $call_authorize = "mining.authorize"
    $call_submit = "mining.submit"
    $call_eth = "eth_submitLogin"
    $call_keepalive = "keepalived"
    $algorithm_randomx = "randomx" nocase
    $algorithm_cryptonight = "cryptonight" nocase
    $algorithm_ethash = "ethash" nocase
    $algorithm_kawpow = "kawpow" nocase
    $algorithm_equihash = "equihash" nocase
    $algorithm_autolykos = "autolykos" nocase
    $algorithm_sha256d = "sha256d"
    $report_hashrate = "hashrate" nocase
    $report_donation = "donate-level"
    $report_share = "share accepted" nocase
  condition:
    uint32(0) == 0x464c457f
    and any of ($pool_*) and any of ($call_*) and any of ($algorithm_*) and any of ($report_*)
}

rule miner_config {
  strings:
    $object = /^\s{0,16}\{/
    $pools = /"pools"\s{0,8}:\s{0,8}\[/
    $login = /"user"\s{0,8}:/
    $option_donation = "\"donate-level\""
    $option_rig = "\"rig-id\""
    $option_nicehash = "\"nicehash\""
    $option_randomx = "\"randomx\""
  condition:
    filesize < 64KB and $object at 0 and $pools and $login and 2 of ($option_*)
}

rule miner_launcher {
  strings:
    $pool = /stratum[12]?\+(tcp|ssl|tls):\/\/[a-z0-9.-]{4,80}:[0-9]{2,5}/
    $program = /(xmrig|xmr-stak|cpuminer|ccminer|ethminer|nbminer|lolminer|phoenixminer|t-rex)/ nocase
    $account = /\s(-u|--user|--wallet|-wal)[ =]/
  condition:
    filesize < 64KB and uint16(0) == 0x2123 and all of them
}
