/*
 * Puts code that an idle sidecar does not run after the code that it does. Linux maps a program in
 * pieces of 64 KiB, so whatever lies between busy functions counts as resident memory.
 *
 * Each pattern matches mangled names, in which a word follows its length. A pattern that is wrong
 * or outdated only costs memory, which `make bench ONLY=idle` shows.
 */
SECTIONS {
  .text.rare : {
    /* Equal functions are merged under any one of their names, so these small ones stay together. */
    *(.text.*drop_in_place* .text.*grow_one* .text.*9expecting* .text.*8Iterator4next* .text.*bulk_steal_left*)
    *(.text.*4axum5boxed* .text.*12DisplayValue* .text.*11RawVecInner* .text.*8IntoIter*10dying_next*)
    /* The commands that people run. */
    *(.text.*chandler_inspect[0-9]* .text.*12Deserializer*chandler_inspect .text.*8chandler5check* .text.*clap_*)
    *(.text.*12serde_saphyr3ser* .text.*annotate_snippets* .text.*apiextensions_apiserver* .text.*4node*16chandler_inspect*)
    /* A kubeconfig's credential plugins. */
    *(.text.*jsonpath_rust* .text.*4pest* .text.*regex_* .text.*aho_corasick*)
    /* Serving the whole cluster. */
    *(.text.*3hub7cluster* .text.*3hub7watches* .text.*6Offers* .text.*4read*10controller* .text.*10serde_json*4live*)
    /* Answering clients of the API and of the metrics. */
    *(.text.*18chandler_apiserver7handler* .text.*18chandler_apiserver4read*)
    *(.text.*18chandler_apiserver10connection* .text.*6server4conn* .text.*6rustls6server*)
    *(.text.*5proto2h1* .text.*tungstenite* .text.*7timeout*18chandler_apiserver*)
    *(.text.*17handle_connection* .text.*7handler* .text.*13authorization*8chandler*)
    *(.text.*8portable* .text.*9SliceRead*4pool* .text.*17prometheus_client*6encode*)
    /* Features that may be off, and in-tree volume sources. */
    *(.text.*10publishing7publish* .text.*9templates* .text.*13WirePublished*)
    *(.text.*13driver_health* .text.*8protobuf*11k8s_openapi* .text.*11k8s_openapi*7clients*)
    *(.text.*3tls9authority* .text.*7Manager4pass* .text.*10unregister* .text.*13DynamicObject*)
    *(.text.*5parts*9placement* .text.*8steering*7Tracker*)
    /* Attaching, resizing and deleting. */
    *(.text.*8attacher3act* .text.*7resizer*3run* .text.*5parts*6delete* .text.*7look_up* .text.*10finalizers*)
    *(.text.*18deserialize_struct*10attachment* .text.*3job*8snapshot*)
    /* Forms of input that serde allows and that seldom come. */
    *(.text.*10serde_json5value*11k8s_openapi* .text.*7StrRead*5cache* .text.*10serde_json*10scheduling*)
    *(.text.*11visit_bytes* .text.*9___Visitor*9visit_seq* .text.*7private*4meta* .text.*7content*8chandler*)
    *(.text.*5value*10WireSource* .text.*12Deserializer*5parts* .text.*5value*11WireContent*)
    *(.text.*6option*5Value* .text.*8WireMeta*7Entries* .text.*4read*5claim* .text.*5impls*5claim*)
    *(.text.*5impls*3pod* .text.*5impls*9provision* .text.*5impls*4pool*)
    /* Sorting and merging tree nodes. Each type has a copy, and small collections skip it. */
    *(.text.*6stable9quicksort* .text.*6stable5drift* .text.*BalancingContext*)
    /* Backtraces and debug output. */
    *(.text.*5gimli* .text.*Debug*)
  }
} INSERT AFTER .text;
