// Makes 100 writes through cgo, from goroutines whose stacks grow, move and are scanned meanwhile.
package main

// #cgo LDFLAGS: -libverbs
// #include "loopback.h"
import "C"

import (
	"runtime"
	"sync"
)

func writeDeeper(qp *C.struct_ibv_qp, times int) byte {
	var ballast [4096]byte
	C.write_once(qp)
	runtime.GC()
	if times > 1 {
		ballast[times] = writeDeeper(qp, times-1)
	}
	return ballast[times/2]
}

func main() {
	qps := []*C.struct_ibv_qp{C.open_qp(), C.open_qp(), C.open_qp(), C.open_qp()}
	C.wait_for_go()
	var writers sync.WaitGroup
	for _, qp := range qps {
		writers.Add(1)
		go func(qp *C.struct_ibv_qp) {
			defer writers.Done()
			writeDeeper(qp, 25)
		}(qp)
	}
	writers.Wait()
}
