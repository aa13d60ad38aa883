defaults: [empty_cache, _self_]
memory_limit: ${oc.env:LEAKCB_NO_SUCH_VARIABLE,2MB}
on_oom_soon: off
