On_Pressure: [Warn, Empty_Cache]  # café
memory_limit: 2 mib
on_oom_soon: []
