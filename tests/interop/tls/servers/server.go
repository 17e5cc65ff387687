// Streams `max_tokens` tokens from net/http, over HTTP/1.1 or HTTP/2. Arguments: port, certificate, key.
// With only a port, it speaks HTTP/2 in the clear.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"runtime"
	"time"
)

// Every other connection is wrapped, as listeners that count or limit them do.
type listener struct {
	net.Listener
	accepted int
}

type wrapper struct {
	net.Conn
	number int
}

func (l *listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if l.accepted++; err == nil && l.accepted%2 == 0 {
		conn = &wrapper{conn, l.accepted}
	}
	return conn, err
}

func stream(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Tokens int `json:"max_tokens"`
		Pause  int `json:"pause_ms"`
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, "no JSON", http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	event := func(data string) {
		fmt.Fprintf(w, "data: %s\n\n", data)
		w.(http.Flusher).Flush()
	}
	for range request.Tokens {
		select {
		case <-r.Context().Done():
			return
		case <-time.After(time.Duration(request.Pause) * time.Millisecond):
			event(`{"choices":[{"index":0,"delta":{"content":"a"}}]}`)
		}
	}
	event(`{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}`)
	event("[DONE]")
}

func main() {
	// Each collection walks and moves stacks, which is what a return probe does not survive.
	go func() {
		for range time.Tick(50 * time.Millisecond) {
			runtime.GC()
		}
	}()
	tcp, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	if len(os.Args) == 2 {
		server := http.Server{Handler: http.HandlerFunc(stream), Protocols: new(http.Protocols)}
		server.Protocols.SetUnencryptedHTTP2(true)
		log.Fatal(server.Serve(tcp))
	}
	log.Fatal(http.ServeTLS(&listener{Listener: tcp}, http.HandlerFunc(stream), os.Args[2], os.Args[3]))
}
